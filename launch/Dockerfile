# NVIDIA's image brings PyTorch, Triton, Transformer Engine and apex.
# From the repository's root:
#
#   docker build -f launch/Dockerfile -t nvfp4-rl .
#   enroot import -o nvfp4-rl.sqsh dockerd://nvfp4-rl
#
# 26.04 is the first tag whose PyTorch is 2.11 or later. Its Transformer Engine, 2.14, serves for the fused Adam.
# `trainer.spec: transformer_engine` and `nvfp4_rl.te` need 2.19: choose a later tag with --build-arg TAG=...
ARG TAG=26.04-py3
FROM nvcr.io/nvidia/pytorch:${TAG}
COPY . /opt/nvfp4-rl
# The tested versions of everything but PyTorch, Triton and CUDA, which stay the image's. The image's own
# constraints would contradict ours, so of those only the same three are kept.
RUN IMAGES='^(torch|triton|pytorch-triton|nvidia-[^=]*|cuda-[^=]*)==' \
    && { grep -Ev "$IMAGES" /opt/nvfp4-rl/constraints.txt; pip list --format=freeze | tr _ - | grep -E "$IMAGES"; } \
        >/tmp/constraints.txt \
    && PIP_CONSTRAINT=/tmp/constraints.txt pip install --no-cache-dir /opt/nvfp4-rl
