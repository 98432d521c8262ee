"""One rank among several, under torch.distributed."""
