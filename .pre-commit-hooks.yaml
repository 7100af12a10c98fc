- id: boolang-check
  name: boolang check
  description: Report the errors and warnings of boolang programs, with no model.
  entry: boolang check
  # The boolang that is installed: an environment of the hook's own would download torch.
  language: system
  files: (?i)\.boolc?$
