"""Sends and recvs between GPUs, through peer memory or NCCL."""
