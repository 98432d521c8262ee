"""PaddlePaddle's dynamic graph, as reference and as candidate."""
