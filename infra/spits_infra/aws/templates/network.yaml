AWSTemplateFormatVersion: "2010-09-09"
Description: SPITS - a VPC with a subnet in each zone. It has no NAT gateway, and is free while idle.

Parameters:
  Zone1: {Type: String, Default: ""}
  Zone2: {Type: String, Default: ""}
  Zone3: {Type: String, Default: ""}
  Zone4: {Type: String, Default: ""}
  Zone5: {Type: String, Default: ""}
  Zone6: {Type: String, Default: ""}

Conditions:
  HasZone1: !Not [!Equals [!Ref Zone1, ""]]
  HasZone2: !Not [!Equals [!Ref Zone2, ""]]
  HasZone3: !Not [!Equals [!Ref Zone3, ""]]
  HasZone4: !Not [!Equals [!Ref Zone4, ""]]
  HasZone5: !Not [!Equals [!Ref Zone5, ""]]
  HasZone6: !Not [!Equals [!Ref Zone6, ""]]

Resources:
  Vpc:
    Type: AWS::EC2::VPC
    Properties: {CidrBlock: 10.77.0.0/16, EnableDnsSupport: true, EnableDnsHostnames: true}
  Gateway:
    Type: AWS::EC2::InternetGateway
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: !Ref Vpc, InternetGatewayId: !Ref Gateway}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: !Ref Vpc}
  ToTheInternet:
    Type: AWS::EC2::Route
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref Routes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}

  Subnet1:
    Type: AWS::EC2::Subnet
    Condition: HasZone1
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone1, CidrBlock: 10.77.0.0/19}
  Subnet1Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone1
    Properties: {SubnetId: !Ref Subnet1, RouteTableId: !Ref Routes}
  Subnet2:
    Type: AWS::EC2::Subnet
    Condition: HasZone2
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone2, CidrBlock: 10.77.32.0/19}
  Subnet2Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone2
    Properties: {SubnetId: !Ref Subnet2, RouteTableId: !Ref Routes}
  Subnet3:
    Type: AWS::EC2::Subnet
    Condition: HasZone3
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone3, CidrBlock: 10.77.64.0/19}
  Subnet3Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone3
    Properties: {SubnetId: !Ref Subnet3, RouteTableId: !Ref Routes}
  Subnet4:
    Type: AWS::EC2::Subnet
    Condition: HasZone4
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone4, CidrBlock: 10.77.96.0/19}
  Subnet4Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone4
    Properties: {SubnetId: !Ref Subnet4, RouteTableId: !Ref Routes}
  Subnet5:
    Type: AWS::EC2::Subnet
    Condition: HasZone5
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone5, CidrBlock: 10.77.128.0/19}
  Subnet5Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone5
    Properties: {SubnetId: !Ref Subnet5, RouteTableId: !Ref Routes}
  Subnet6:
    Type: AWS::EC2::Subnet
    Condition: HasZone6
    Properties: {VpcId: !Ref Vpc, AvailabilityZone: !Ref Zone6, CidrBlock: 10.77.160.0/19}
  Subnet6Routes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZone6
    Properties: {SubnetId: !Ref Subnet6, RouteTableId: !Ref Routes}

Outputs:
  Vpc:
    Value: !Ref Vpc
