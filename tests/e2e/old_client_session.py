"""What a user of chai-guanaco does, for its own environment. Prints what it was told, as JSON on the last line."""

import builtins
import json
import sys

from chai_guanaco import chat, feedback, formatters, submit, utils

url, key, repo = sys.argv[1:]
utils.BASE_URL = chat.BASE_URL = feedback.BASE_URL = url
typed = iter(["accept", "Hello there", "exit"])
builtins.input = lambda _: next(typed)

# As `chai-guanaco login` leaves it.
with open(f"{utils.guanaco_data_dir()}/developer_key.json", "w") as file:  # noqa: PTH123
    file.write(key)

submitter = submit.ModelSubmitter(verbose=True)
submitter._get_request_interval = 1
params = {"temperature": 0.99, "top_p": 0.2, "top_k": 40, "repetition_penalty": 1.1, "stopping_words": ["\n"]}
asked = {"model_repo": repo, "generation_params": params, "formatter": formatters.VicunaFormatter(), "model_name": "v"}
name = submitter.submit(asked)
told = {"id": name, "listed": submit.get_my_submissions(), "leaderboard": utils.get_all_historical_submissions(key)}
chat.SubmissionChatbot(name).chat("leo", show_model_input=True)
told |= {"deactivated": submit.deactivate_model(name), "torn down": submit.teardown_model(name)}
print(json.dumps(told))
