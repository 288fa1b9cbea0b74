import pytest
from emulator import client


@pytest.fixture(autouse=True)
def on_first_card():
    client.start()
