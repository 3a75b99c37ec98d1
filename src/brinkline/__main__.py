from brinkline.cli.main import main

main()
