# A two-layer Qwen3 that starts from random weights, with a byte-level tokenizer.
model_type: qwen3
settings:
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 4
  head_dim: 32
  max_position_embeddings: 2048
  tie_word_embeddings: true
  initializer_range: 0.05
  rope_parameters: {rope_type: default, rope_theta: 10.0}   # short wavelengths tell the cells of a grid apart
words: ['{"values":[', ']}']
