"""The listening test of Sec. 4: its design, its items, the page, the answers and their analysis."""
