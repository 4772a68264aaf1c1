"""The provider, metrics source and state store for AWS: EC2, CloudWatch and DynamoDB."""
