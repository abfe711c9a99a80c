# Builds the wheels and the images, and tries each. A tag such as v0.2.0 also pushes the images to the repository's registry.
name: Build

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, architecture: x86_64}
          - {runner: ubuntu-24.04-arm, architecture: aarch64}
    runs-on: ${{ matrix.runner }}
    # The oldest C library that torch's own wheels accept.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.architecture }}
    env:
      PYTHON: /opt/python/cp311-cp311/bin/python
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build
        run: |
          "$PYTHON" -m build --outdir built
          auditwheel repair --wheel-dir dist built/*.whl
          mv built/*.tar.gz dist
      - name: Check that no kernels are missing, which a build only warns of
        run: |
          "$PYTHON" -m zipfile --list dist/*.whl > contents
          for name in $("$PYTHON" -c "import runpy; print(*runpy.run_path('shard/shardline_shard/ops/cpu/build.py')['targets']())"); do
            grep "libkernels_$name.so" contents
          done
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.architecture }}
          path: dist

  image:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {variant: cuda13, device: cuda, cuda: 13}
          - {variant: cuda12, device: cuda, cuda: 12}
          - {variant: cpu, device: cpu, cuda: 13}
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for CUDA's libraries
        if: matrix.device == 'cuda'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - name: Build
        run: >
          docker build --file deploy/Dockerfile --tag shardline
          --build-arg DEVICE=${{ matrix.device }} --build-arg CUDA=${{ matrix.cuda }} .
      - name: Serve a request on the CPU, as an ordinary user on a read-only root
        run: |
          docker run --detach --name server --read-only --user 65532 --volume /data shardline --device cpu --port 8080
          trap 'docker logs server' EXIT
          docker exec server curl --fail --retry 90 --retry-delay 2 --retry-all-errors localhost:8080/health
          docker exec server curl --fail localhost:8080/generate --data '{"inputs": "Hello", "parameters": {"max_new_tokens": 8}}'
      - name: Push
        if: startsWith(github.ref, 'refs/tags/v')
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-${{ matrix.variant }}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker tag shardline "$image"
          docker push "$image"
