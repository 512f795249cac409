from tests.support.vllm_facts.files import generate
from tests.support.vllm_facts.source import pinned_source

for path, text in generate(pinned_source()).items():
    path.write_text(text)
