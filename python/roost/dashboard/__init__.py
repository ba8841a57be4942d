"""Shows a run: as a page, to TensorBoard, to Prometheus and as a Perfetto trace.

It has no Python interface: `roost dashboard`, `roost report` and `--tensorboard` use it. A `_run`
feeds the events from a `_log_reader` into one `_history`, and all four outputs are made from that.
"""
