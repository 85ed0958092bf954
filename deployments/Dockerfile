# From the repository's root: docker build --file deployments/Dockerfile --tag regraft .
# torch's wheel brings the CUDA libraries, and the container runtime brings the driver.
FROM python:3.11-slim-bookworm

# tini passes SIGTERM on, so that an evicted run saves. Triton and DeepSpeed look for a compiler when they start.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential tini \
    && rm -rf /var/lib/apt/lists/*

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[postgresql,qlora,s3,suites]' \
    && useradd --create-home --uid 1000 regraft \
    && install --directory --owner regraft /var/lib/regraft

USER 1000
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    REGRAFT_HOME=/var/lib/regraft/home \
    HF_HOME=/var/lib/regraft/huggingface \
    DO_NOT_TRACK=1
WORKDIR /home/regraft
ENTRYPOINT ["tini", "--"]
CMD ["regraft", "--help"]
