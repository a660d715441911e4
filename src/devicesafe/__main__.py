import sys

from devicesafe.cli import main

sys.exit(main())
