"""torch's report on the environment, and CANN's version."""

from devicehub_npu.device_module.driver import get_cann_version as get_cann_version
from torch.utils.collect_env import get_pretty_env_info


def main() -> None:
    print(f"{get_pretty_env_info()}\nCANN: {get_cann_version()}, through devicehub")


if __name__ == "__main__":
    main()
