# The image for launch/kubernetes.sh. From the repository's root:
#   docker build -f launch/Dockerfile -t IMAGE .
# The cuda extra installs CUDA 12's libraries, so the host needs only a driver. For CUDA 13, add
# --build-arg EXTRAS=cuda13,buckets. This has never been built.
FROM python:3.14-slim
ARG EXTRAS=cuda,buckets

COPY pyproject.toml requirements.txt README.md LICENSE /source/
COPY configs /source/configs
COPY spot_jax /source/spot_jax
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && useradd --create-home --uid 1000 spot

USER 1000
WORKDIR /home/spot
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["spot", "--help"]
