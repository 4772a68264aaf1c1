AWSTemplateFormatVersion: "2010-09-09"
Description: SPITS - what the head and the workers of every run are launched with.

Parameters:
  Vpc: {Type: String}
  Bucket: {Type: String}
  EfsSecurityGroup: {Type: String, Default: ""}
  # ARNs separated by commas, or nothing:
  DataBuckets: {Type: String}
  DataToRead: {Type: String}
  DataToWrite: {Type: String}

Conditions:
  HasEfs: !Not [!Equals [!Ref EfsSecurityGroup, ""]]
  Reads: !Not [!Equals [!Ref DataToRead, ""]]
  Writes: !Not [!Equals [!Ref DataToWrite, ""]]

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SPITS machines, which only each other can reach
      VpcId: !Ref Vpc
  FromEachOther:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !Ref Group
      SourceSecurityGroupId: !Ref Group
      IpProtocol: tcp
      FromPort: 1024
      ToPort: 65535
  ToEfs:
    Type: AWS::EC2::SecurityGroupIngress
    Condition: HasEfs
    Properties:
      GroupId: !Ref EfsSecurityGroup
      SourceSecurityGroupId: !Ref Group
      IpProtocol: tcp
      FromPort: 2049
      ToPort: 2049

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: head
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
                Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/results/*
              - Effect: Allow
                Action: s3:PutObject
                Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/join/*
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: sts:AssumeRole, Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:GetObject
                Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/join/*
  EveryMachine:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: machine
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:GetObject
            Resource:
              - !Sub arn:${AWS::Partition}:s3:::${Bucket}/start/*
              - !Sub arn:${AWS::Partition}:s3:::${Bucket}/staged/*
          - Effect: Allow
            Action: s3:PutObject
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}/logs/*
          # Without this, S3 answers "denied" for an object that is not there yet.
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: dynamodb:GetItem
            Resource: !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/spits
          - Effect: Allow
            Action: cloudwatch:PutMetricData
            Resource: "*"
            Condition: {StringEquals: {cloudwatch:namespace: SPITS}}
  ReadingData:
    Type: AWS::IAM::Policy
    Condition: Reads
    Properties:
      PolicyName: s3-read
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: s3:ListBucket, Resource: !Split [",", !Ref DataBuckets]}
          - {Effect: Allow, Action: s3:GetObject, Resource: !Split [",", !Ref DataToRead]}
  WritingData:
    Type: AWS::IAM::Policy
    Condition: Writes
    Properties:
      PolicyName: s3-write
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Split [",", !Ref DataToWrite]
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref HeadRole]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref WorkerRole]}

  # Each launch adds its run's image, disk and boot script.
  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: spits
      LaunchTemplateData:
        IamInstanceProfile: {Name: !Ref WorkerProfile}
        InstanceInitiatedShutdownBehavior: terminate
        MetadataOptions: {HttpEndpoint: enabled, HttpTokens: required, HttpPutResponseHopLimit: 1}
        NetworkInterfaces:
          - DeviceIndex: 0
            AssociatePublicIpAddress: true
            DeleteOnTermination: true
            Groups: [!Ref Group]

Outputs:
  HeadProfile:
    Value: !Ref HeadProfile
  WorkerRole:
    Value: !GetAtt WorkerRole.Arn
  LaunchTemplate:
    Value: !Ref LaunchTemplate
