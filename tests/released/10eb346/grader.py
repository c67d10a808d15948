def says_it(reference, completion):
    return reference in completion.split()
