"""The `voices` service: it checks uploads, and is the only writer of the bucket."""
