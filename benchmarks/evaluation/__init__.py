"""From checkpoint folders to a verdict, beside a PEFT and transformers script."""
