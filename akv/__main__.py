import sys

from akv.cli.main import main

sys.exit(main())
