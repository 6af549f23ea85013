"""Three ranks, which each end while the one before is in its very last exit handler. Rank 1 hosts a group's store."""

import ctypes
import os

import loraga

if __name__ == "__main__":
    libc, process_rank = ctypes.CDLL(None), int(os.environ["PADDLE_TRAINER_ID"])
    # Handlers run in reverse order, so this sleep comes after all of Paddle's destructors.
    libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(2 * (2 - process_rank)), None)
    loraga.setup_distributed()

    import paddle.distributed as dist

    dist.init_parallel_env()
    dist.new_group([1, 2])
    dist.barrier()
