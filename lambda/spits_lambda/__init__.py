"""The optimizer as an AWS Lambda function. It needs only the standard library and boto3."""
