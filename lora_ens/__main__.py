from lora_ens.cli import main

main()
