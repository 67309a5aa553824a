import sys

from kerf.cli import main

sys.exit(main())
