name: On a GPU

# No pull request starts this, since it runs on a machine of your own. To try one, read it, push it to a branch of this
# repository, and start the workflow on that branch.
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      architectures:
        description: TORCH_CUDA_ARCH_LIST
        default: 8.0+PTX 9.0

permissions:
  contents: read

# Two runs on one card would spoil each other's timings.
concurrency:
  group: gpu

jobs:
  validate:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    env:
      NAME: gpuconv-${{ github.run_id }}-${{ github.run_attempt }}
      TORCH_CUDA_ARCH_LIST: ${{ inputs.architectures || '8.0+PTX 9.0' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker build --build-arg TORCH_CUDA_ARCH_LIST --tag "$NAME" .
      - run: docker run --gpus all --network none --shm-size 1g --name "$NAME" "$NAME"
      - name: Copy the reports out
        if: ${{ !cancelled() }}
        run: docker cp "$NAME:/opt/gpuconv/reports" reports
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: reports
      - name: Remove the container and the image
        if: always()
        run: docker rm --force "$NAME" && docker rmi --force "$NAME"
