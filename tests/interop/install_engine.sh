#!/usr/bin/env bash
# Install vllm or sglang in the given environment, from its makers' wheel, to run on an x86 CPU.
set -euo pipefail
engine=$1
cd "$2"
export PATH=$PWD/bin:$PATH
declare -A versions=([vllm]=0.36.0 [sglang]=1.0.1)
version=${versions[$engine]}

pip install --quiet uv
uv pip install --quiet --python . --no-deps "$engine==$version"
# Its dependencies, without those for GPUs, audio and video. Both get vLLM's torch, so that they share its files.
unused='cuda|flashinfer|humming|instanttensor|fastsafetensors|modelscope|nvidia-(cudnn|cutlass|mathdx)|nvshmem|nvtx'
unused+='|outlines==|py-spy|PyNv|quack|sgl|tilelang|timm|tml|tokenspeed|torch'
sed -n 's/^Requires-Dist: //p' lib/python*/site-packages/"$engine-$version".dist-info/METADATA |
    grep -vE "extra ==|^($unused)" >requirements.txt
uv pip install --quiet --python . --requirements requirements.txt torch==2.14.0 torchvision==0.29.2
[ "$engine" = vllm ] || exit 0

# The wheel has only CUDA kernels, so build those for AVX2 from the source release.
uv pip install --quiet --python . setuptools-rust setuptools-scm wheel
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    pip download --quiet --no-deps --no-build-isolation --no-binary vllm "vllm==$version"
tar -xf "vllm-$version.tar.gz" --strip-components=1 "vllm-$version/csrc"
site=$(echo "$PWD"/lib/python*/site-packages)
cd csrc
# vLLM's own build fetches oneDNN by git. Without those kernels it multiplies by torch.
sed -i '692,694c#if 0' cpu/torch_bindings.cpp
# The models are tiny, so few head sizes and no optimisation save the most time.
(cd cpu && python -c 'import generate_cpu_attn_dispatch as g; g.HEAD_DIMS_32[:], g.HEAD_DIMS_16[:] = [32, 64], []; g.main()')
flags=(-std=c++20 -O0 -w -fPIC -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C
    -I. -Icpu "-I$site/torch/include" "-I$site/torch/include/torch/csrc/api/include"
    "-I$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
echo '#include <torch/all.h>' >all.h
g++ "${flags[@]}" all.h
g++ "${flags[@]}" -include all.h -shared -o "$site/vllm/_C.abi3.so" \
    cpu/{activation,cpu_attn,cpu_fused_moe,cpu_isa,dynamic_4bit_int_moe_cpu,fp8_quant,layernorm,mamba_cpu}.cpp \
    cpu/{mla_decode,pos_encoding,sampling_kernels,sgl-kernels/fla,spec_decode_utils,topk_topp_exact}.cpp \
    cpu/{torch_bindings,utils}.cpp "-L$site/torch/lib" -ltorch -ltorch_cpu -lc10
rm all.h.gch
for name in _C_AVX2 _C_AVX512; do # it imports the name that suits the processor
    ln -sf _C.abi3.so "$site/vllm/$name.abi3.so"
done
