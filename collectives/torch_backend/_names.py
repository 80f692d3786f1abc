"""What torch knows the back end by."""

NAME = "collectives"
DEVICES = ["cpu", "cuda"]
#: The `pg_options` of a group that was asked for as Gloo's.
FOR_GLOO = object()
