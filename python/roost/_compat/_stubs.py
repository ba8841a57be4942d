"""Monarch's names that Roost's own modules have, although they do nothing here or only raise.

Those modules take them from this one as the plugin "monarch", on first use. So a program that has
only changed its imports keeps working without `roost compat`.
"""

from __future__ import annotations

import warnings
from typing import Any, NoReturn

from roost import _core
from roost._common.unsupported import unsupported
from roost.actor._runtime import started_process
from roost.rdma import is_ibverbs_available

# `configure` keeps these, whatever their values, and they have no effect.
IGNORED_SETTINGS = """
    actor_queue_dispatch actor_spawn_max_idle channel_net_rx_buffer_full_check_interval
    channel_reconnect_timeout channel_tcp_congestion channel_tcp_keepalive_idle
    codec_max_frame_length default_encoding enable_dest_actor_reordering_buffer
    enable_file_capture enable_otel_metrics enable_otel_tracing enable_recorder_tracing
    enable_sqlite_tracing enable_unawaited_python_task_traceback file_log_level force_file_log
    forwarder_flush_timeout get_actor_state_max_idle get_proc_state_max_idle
    host_spawn_ready_timeout max_cast_dimension_size max_cast_fanout mesh_admin_addr
    mesh_admin_config_dump_bridge_timeout mesh_admin_max_concurrent_resolves
    mesh_admin_pyspy_bridge_timeout mesh_admin_pyspy_client_timeout
    mesh_admin_pyspy_max_profile_duration mesh_admin_pyspy_timeout mesh_admin_query_child_timeout
    mesh_admin_resolve_actor_timeout mesh_admin_single_host_timeout mesh_admin_tree_timeout
    mesh_bootstrap_enable_pdeathsig mesh_orphan_timeout mesh_proc_spawn_max_idle
    mesh_terminate_concurrency mesh_terminate_timeout message_ack_every_n_messages
    message_ack_time_interval message_delivery_timeout message_latency_sampling_rate
    message_ttl_default monarch_log_suffix otel_metric_export_interval
    pending_actor_delivery_timeout prefix_with_rank proc_launcher_kind proc_stop_max_idle
    process_memory_metric_interval pyspy_bin rdma_cq_poller_per_device
    rdma_host_odp rdma_max_chunk_size_mb
    rdma_max_nics_per_buffer rdma_min_stripe_size_kb rdma_peer_device_affinity rdma_qp_init_timeout
    rdma_qps_per_cq rdma_qps_per_peer rdma_runtime_worker_threads rdma_tcp_fallback_parallelism
    read_log_buffer scuba_log_enter_exit sequencer_max_locked_keys server_heartbeat_interval
    small_write_threshold split_max_buffer_age split_max_buffer_size stop_grace_period
    supervision_watchdog_timeout tail_log_lines terminated_snapshot_retention tokio_worker_threads
    use_direct_spawn
""".split()  # noqa: SIM905


def attach(addr: str) -> None:
    """Only checks the address. A controller must reach its workers, but need not be reachable."""
    _core.check_address(addr)
    if started_process() is not None:
        raise RuntimeError("attach() must be called before any other use of Roost")


def debug_controller() -> NoReturn:
    """Raises NotImplementedError."""
    unsupported("debug_controller")


def sync_workspace(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    """Raises NotImplementedError."""
    unsupported("sync_workspace")


def fetch_add(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    """Raises NotImplementedError."""
    raise NotImplementedError("Roost has no atomic operations on buffers")


compare_and_swap = fetch_add


def is_rdma_available() -> bool:
    """A deprecated name for `is_ibverbs_available`."""
    warnings.warn("use is_ibverbs_available() or get_rdma_backend()", DeprecationWarning, 2)
    return is_ibverbs_available()
