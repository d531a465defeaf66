# This image has not been built yet; docs/hardware.md says what was checked, and docs/installation.md how to run it.
# The wheels of torch bring their own CUDA libraries, so the host needs only its driver and NVIDIA's container toolkit.
FROM python:3.12-slim-bookworm

# Triton, which torch and the engines use on a GPU, compiles its launchers at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# vllm and sglang pin different releases of torch, so name at most one of them.
ARG EXTRAS=quantize,serve,tensorboard
WORKDIR /opt/lightrft_like
COPY . .
RUN pip install --no-cache-dir ".[${EXTRAS}]"

# The examples name their files from the working directory.
RUN useradd --create-home --uid 1000 trainer && cp -r examples /home/trainer/ \
    && mkdir /home/trainer/out /home/trainer/.cache && chown -R trainer /home/trainer
USER trainer
WORKDIR /home/trainer
CMD ["lightrft-like", "doctor"]
