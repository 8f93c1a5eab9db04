"""How much errors grow on rows unlike the training rows, from rows that were held out in the same way.

A rise is one in the squared error of the standardised target.
"""
