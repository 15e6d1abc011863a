"""A stand-in for S3 on this machine."""

import boto3
from moto.server import ThreadedMotoServer


def start_s3(bucket):
    """A running server with one empty bucket, its address, and a client for it."""
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    endpoint = "http://{}:{}".format(*moto.get_host_and_port())
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
    client.create_bucket(Bucket=bucket)
    return moto, endpoint, client
