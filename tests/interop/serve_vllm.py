"""The `vllm` command, on a machine that cannot pin memory, as its connector for hidden states asks without a look."""

import torch

empty_like = torch.empty_like
torch.empty_like = lambda *args, pin_memory=False, **kwargs: empty_like(*args, **kwargs)  # also in its spawned workers

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
