# The default target is the server, which is weightsvc-lite. `--target gpu` also runs models.
ARG PYTHON_IMAGE=python:3.12-slim-trixie
# Only compiles the kernels. Its C and C++ libraries must be no newer than those of PYTHON_IMAGE.
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-devel-ubuntu24.04

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --create-home weightsvc && install -d -o weightsvc -g root -m 770 /data
ENV PATH=/opt/weightsvc/bin:$PATH WEIGHTSVC_REGISTRY=/data PYTHONUNBUFFERED=1
WORKDIR /home/weightsvc
ENTRYPOINT ["weightsvc"]
CMD ["serve", "--host", "0.0.0.0", "--first-token"]
EXPOSE 8470
HEALTHCHECK --interval=15s --timeout=30s --start-period=30s CMD ["python3", "-I", "/opt/healthcheck.py"]
COPY deploy/healthcheck.py /opt/

FROM ${PYTHON_IMAGE} AS server-packages
WORKDIR /source
COPY . .
RUN python3 -m venv /tmp/pip && python3 -m venv --without-pip /opt/weightsvc \
 && /tmp/pip/bin/pip --python /opt/weightsvc/bin/python install --no-cache-dir \
      --constraint constraints.txt './lite[postgres,s3]'
# 40 MB that a server never reads: the libraries' own tests, and botocore's descriptions of all the AWS services
# but S3 and those that give out credentials.
RUN cd /opt/weightsvc/lib/python3*/site-packages \
 && find . -type d -name tests -prune -exec rm -r {} + \
 && find botocore/data -mindepth 1 -maxdepth 1 -type d \
      ! -name s3 ! -name signin ! -name sso ! -name sso-oidc ! -name sts -exec rm -r {} +

FROM ${CUDA_IMAGE} AS cuda-wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3-venv \
 && python3 -m venv /tmp/pip
COPY . /source
RUN WEIGHTSVC_CUDA=ON /tmp/pip/bin/pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM runtime AS gpu
COPY constraints.txt /tmp/
COPY --from=cuda-wheel /wheel /tmp/wheel
RUN python3 -m venv /opt/weightsvc \
 && pip install --no-cache-dir --constraint /tmp/constraints.txt "$(echo /tmp/wheel/*.whl)[gpu,postgres,s3]"
# NVIDIA's container toolkit reads these, and mounts the host's driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
VOLUME /data

FROM runtime AS server
COPY --from=server-packages /opt/weightsvc /opt/weightsvc
USER 10001
VOLUME /data
