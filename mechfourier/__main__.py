from mechfourier.cli.main import main

main()
