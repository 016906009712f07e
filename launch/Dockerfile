# This file has not been built or run. NVIDIA's image brings PyTorch, Triton, Transformer Engine and apex.
# Choose a tag whose PyTorch is 2.11 or later. From the repository's root:
#
#   docker build -f launch/Dockerfile --build-arg TAG=26.04-py3 -t nvfp4-rl .
#   enroot import -o nvfp4-rl.sqsh dockerd://nvfp4-rl
ARG TAG
FROM nvcr.io/nvidia/pytorch:${TAG}
COPY . /opt/nvfp4-rl
RUN pip install --no-cache-dir /opt/nvfp4-rl
