"""The tests in torch's `distributed_test.py` that we do not run, by reason, without their `test_` prefix."""

import torch

LEFT_OUT = {
    "It uses a GPU without asking for one": [
        "all_to_all_cuda",
        "all_to_all_cuda_complex",
        "all_to_all_full_group_cuda",
        "all_to_all_group_cuda",
        "batch_isend_irecv_op_err",
    ],
    "It needs Gloo's own monitored barrier and its messages": [
        "monitored_barrier_failure_order",
        "monitored_barrier_gloo",
        "monitored_barrier_gloo_rank_0_timeout",
        "monitored_barrier_gloo_subgroup",
        "monitored_barrier_wait_all_ranks",
    ],
    "It expects Gloo's wording of a timeout": [
        "barrier_timeout_arg",
        "barrier_timeout_full_group",
        "barrier_timeout_group",
    ],
    "It starts a group by torch's own rendezvous": ["barrier_timeout_global"],
    "It needs torchvision, and communicates nothing": ["SyncBatchNorm_process_group"],
}
if torch.__version__ < "2.13":
    LEFT_OUT["It asks for an NCCL subgroup, and gets a real one"] = ["batch_isend_irecv_mixed_backend_err"]
