"""The AWS resources and services that cloud runs use."""
