import sys

from devicehub.cli import main

sys.exit(main())
