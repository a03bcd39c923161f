"""What the options of TRL, axolotl and LLaMA-Factory are called here."""
