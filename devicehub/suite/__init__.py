"""The shared suite, behind ``devicehub test``. ``docs/suite.md`` says what it checks."""
