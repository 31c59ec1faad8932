from pgfs.cli.main import main

main()
