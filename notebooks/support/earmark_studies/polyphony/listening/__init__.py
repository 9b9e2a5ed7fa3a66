"""The listening test of Sec. 4: its stimuli, the page, the answers and their analysis."""
