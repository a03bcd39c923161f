"""The commands that serve a draft, with paths and counts left to fill in."""


def serve_by_vllm(method: str) -> str:
    settings = f'"method":"{method}","model":{{draft_in_json}},"num_speculative_tokens":{{count}}'
    return "vllm serve {target} --speculative-config '{{" + settings + "}}'"


def serve_by_sglang(algorithm: str, subfolder: str = "") -> str:
    chain = "" if algorithm == "DFLASH" else " --speculative-num-steps {count} --speculative-eagle-topk 1"
    return (
        f"python -m sglang.launch_server --model-path {{target}} --speculative-draft-model-path {{draft}}{subfolder} "
        f"--speculative-algorithm {algorithm}{chain} --speculative-num-draft-tokens {{count_with_anchor}}"
    )


def serve_by_llama_cpp(kind: str) -> str:
    borrowed = "" if kind == "simple" else " --target-model-dir {target}"
    return (
        f"convert_hf_to_gguf.py {{draft}}{borrowed} --outtype bf16 --outfile draft.gguf && "
        f"llama-server -m target.gguf -md draft.gguf --spec-type draft-{kind} --spec-draft-n-max {{count}}"
    )
