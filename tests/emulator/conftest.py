import pytest
from emulator import client


@pytest.fixture(autouse=True)
def on_first_card():
    client.start()
    # Else an executor could not be kept once an earlier test had made the same call.
    client.library().InitPTACacheThreadLocal()
