AWSTemplateFormatVersion: "2010-09-09"
Description: SPITS - the results of runs and their records. Kept when the other stacks are destroyed.

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - {Id: inputs, Status: Enabled, Prefix: staged/, ExpirationInDays: 30}
          - {Id: logs, Status: Enabled, Prefix: logs/, ExpirationInDays: 90}
          - Id: unfinished-uploads
            Status: Enabled
            Prefix: ""
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}

  OnlyOverTls:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {aws:SecureTransport: "false"}}

  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: Delete
    UpdateReplacePolicy: Retain
    Properties:
      TableName: spits
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: run, AttributeType: S}
        - {AttributeName: item, AttributeType: S}
      KeySchema:
        - {AttributeName: run, KeyType: HASH}
        - {AttributeName: item, KeyType: RANGE}

Outputs:
  Bucket:
    Value: !Ref Bucket
