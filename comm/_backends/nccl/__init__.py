"""The NCCL back end."""
