task: word_problems
custom_dataset: !function word_problems.load
test_split: test
fewshot_split: train
fewshot_config:
  sampler: first_n  # the same examples in the same order, so that the prompts share a prefix
num_fewshot: 5
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: ["Question:"]
  max_gen_toks: 80
  do_sample: false
metric_list:
  - metric: exact_match
    regexes_to_ignore: ["(?s).*#### ", "\\s"]
