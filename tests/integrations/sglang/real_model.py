"""The one trained model that the tests use. Running this file downloads it."""

from huggingface_hub import snapshot_download


def folder(download=False):
    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        local_files_only=not download,
    )


if __name__ == "__main__":
    folder(download=True)
