from lightrft_like.cli import main

raise SystemExit(main())
