"""What a bucket holds, for the tests that check that nothing is left in it."""


def keys_in(access):
    """The keys of all objects and open uploads."""
    s3, bucket = access.client(), {"Bucket": access.bucket}
    objects = [found["Key"] for found in s3.list_objects_v2(**bucket).get("Contents", [])]
    # Without a prefix, MinIO lists the uploads of all its buckets. With a whole key, it lists only this bucket's.
    uploads = [found["Key"] for found in s3.list_multipart_uploads(**bucket).get("Uploads", [])]
    return objects + [key for key in uploads if s3.list_multipart_uploads(**bucket, Prefix=key).get("Uploads")]
