"""Looking into finished results: tiles, cases, paired IHC and cancer types."""
