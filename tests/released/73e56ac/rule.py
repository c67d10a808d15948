import json


def listed(reference, completion):
    return completion in json.loads(reference)
