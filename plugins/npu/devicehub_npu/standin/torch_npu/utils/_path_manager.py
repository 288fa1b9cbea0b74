"""The helpers for paths that other projects borrow from torch_npu."""

import os
import shutil
from pathlib import Path


class PathManager:
    @staticmethod
    def make_dir_safety(path: str) -> None:
        os.makedirs(path, 0o750, exist_ok=True)

    @staticmethod
    def remove_path_safety(path: str) -> None:
        if os.path.exists(path):
            shutil.rmtree(path)

    @staticmethod
    def remove_file_safety(file: str) -> None:
        Path(file).unlink(missing_ok=True)

    @staticmethod
    def check_directory_path_readable(path: str) -> None:
        if not os.access(path, os.R_OK):
            raise RuntimeError(f"{path} does not exist or cannot be read.")
